"""The natural gradient's empirical constants. The benchmark `ablations` changes each and reports the cost."""

import dataclasses

TINY = 1e-15
"""So that a leaf without curvature or gradient stays where it is."""


@dataclasses.dataclass
class Constants:
    # The preconditioner. Floors are relative to the mean eigenvalue.
    floor: float = 0.2
    repeated_floor: float = 0.004
    """For the factor of the inputs, which a repeated batch shows exactly."""
    repeated_outputs_floor: float = 0.04
    floor_for_scarcity: float = 4.0
    """A layer's floor rises by this for each weight that it has for each number observed."""
    largest_floor: float = 10.0
    outputs_share: float = 0.2
    """Of that rise, for the factor of the outputs."""
    tail_floor: float = 0.5
    """Stands for the eigenvalues that a wide factor's low-rank inverse leaves out."""
    diagonal_floor: float = 2.0
    first_floor: float = 1e-3
    """For an exact matrix, until the first step has chosen the damping."""
    damping_share: float = 1e-3
    """Of the damping, in an approximate matrix. With all of it, the first steps are plain gradients, which
    saturate a deep net's units."""
    curvature_decay: float = 0.5
    pause_growth: float = 0.8
    """On a stream, the pause between two estimates for each step taken so far."""
    conjugate_gradient_steps: int = 20

    # Steps on a stream.
    momentum: float = 0.75
    nats: float = 6.6e-4
    """A step's divergence for each number predicted, in a layer of 4,096 weights."""
    size_exponent: float = 0.6
    least_size: float = 16.0
    """A smaller leaf counts as this large, since a scalar such as a temperature has far to go."""
    normalised_nats: float = 30.0
    """Times as many for a convolution in a model whose examples interact: batch norm allows longer steps."""
    diagonal_nats: float = 4.0
    """Times as many for a leaf that is no layer."""
    readout_length: float = 2.0
    """Times as long a step for a sequence's last layer, whose rare classes have far to go."""
    largest_change: float = 0.18
    """Of a layer's weights, relative to `1/√fan_in`."""
    vector_scale: float = 0.3
    """Stands for `1/√fan_in` in embeddings, and in leaves that are no layer."""
    weights_share: float = 0.3
    """Once this share of the weights' own size is more, it counts instead, so that they can grow large."""
    clipping_widths: tuple[int, ...] = 24, 40, 480
    """A matrix gets one more round of clipping for each that both its sides exceed. That lifts the mean
    singular value to 1 and, from 40 on, those a third as large. Smaller ones are mostly noise."""
    widest_clipped: int = 100
    """In a layer with one row for each example, clipping a wider matrix costs more time than it saves."""
    full_batch: float = 32.0
    """A batch of fewer observations gets shorter steps, and a longer memory."""
    warm_up: float = 20.0
    """Steps until the full length. They count as observed from the start, which caps the first floors."""
    warm_up_share: float = 0.05
    """Of a run of known length, which takes at least half as many."""
    long_run: float = 400.0
    """A run that is known to be longer gets shorter steps and a longer memory, by up to a half."""
    annealing: float = 500.0
    """After this many steps, the length falls as `1/√t`."""
    cool_down: float = 0.62
    """The last share of a run of known length, over which it falls to 0."""
    cool_down_exponent: float = 0.75

    # Steps by the quadratic model.
    first_damping: float = 3.0
    easing: float = 0.65
    """The damping's factor after a good step."""
    few_observations: float = 16.0
    """A batch of no more is damped at least by its own curvature."""
    many_observations: float = 256.0
    """A batch of fewer counts for that much less, towards the curvature and the damping."""
    coasting: float = 0.93
    """The momentum once a step gains less than a narrow model's rounding."""
    coasting_step: float = 0.7
    least_trust: float = 0.03
    longest_step: float = 1.4
    """On a stream, a step's norm in units of one typical weight."""
    most_unexplained: float = 0.1
    """The largest share of the objective that may count as its noise."""
    unexplained_decay: float = 0.95


CONSTANTS = Constants()
