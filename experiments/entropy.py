"""Is entropy in bits the length of the best code? Each pixel of the 8×8 digits has 17 grey levels."""

import heapq

import numpy as np
from sklearn.datasets import load_digits

import jaxconcepts as jc
from experiments import _harness as lab


def huffman_length(counts: np.ndarray) -> float:
    """The mean bits a symbol of the best prefix code. Each merge adds a bit to every symbol under it."""
    heap, bits = sorted(counts[counts > 0]), 0
    while len(heap) > 1:
        merged = heapq.heappop(heap) + heapq.heappop(heap)
        heapq.heappush(heap, merged)
        bits += merged
    return bits / counts.sum()


def measure(images: np.ndarray, seed: int) -> lab.Results:
    sample = np.random.default_rng(seed).permutation(images)[:1000]
    counts = np.array([np.bincount(pixel, minlength=17) for pixel in sample.T])
    return {
        "entropy": jc.information.entropy(counts, base=2),
        "Huffman code": np.array([*map(huffman_length, counts)]),
    }


def main(options: lab.Options) -> lab.Results:
    images = load_digits().data.astype(int)
    found = lab.sweep("samples", lambda seed: measure(images, seed), options.seeds())
    rows = {name: {"bits_an_image": bits.sum(axis=1)} for name, bits in found.items()}
    lab.table("each pixel by", rows | {"fixed code": {"bits_an_image": 64 * np.log2(17)}}, "bits_an_image")
    excess = found["Huffman code"] - found["entropy"]
    lab.answer("Is every code's length between H and H + 1?", np.all((excess >= 0) & (excess < 1)))

    figure, (coin, pixels, codes) = lab.panels("Entropy in bits", 3)
    heads = np.linspace(0, 1, 101)
    coin.plot(heads, jc.information.entropy(np.c_[heads, 1 - heads], base=2))
    coin.set(title="A coin", xlabel="chance of heads", ylabel="entropy (bits)")
    figure.colorbar(pixels.imshow(found["entropy"].mean(axis=0).reshape(8, 8)), label="entropy (bits)")
    pixels.set(title="Each pixel of a digit", xlabel="column", ylabel="row")
    codes.fill_between([0, 4], [0, 4], [1, 5], color="0.9", label="H to H + 1")
    codes.plot(found["entropy"].ravel(), found["Huffman code"].ravel(), ".", label="a pixel in one sample")
    codes.set(title="The best code", xlabel="entropy H (bits)", ylabel="Huffman code (bits a symbol)")
    codes.legend(fontsize="small")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))
