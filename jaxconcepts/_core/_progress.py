"""The progress bar of long loops."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from jaxconcepts._core._checks import check_flag
from jaxconcepts._core._compile import is_transformed


@contextlib.contextmanager
def progress_bar(progress: bool, total: int | None, unit: str) -> Iterator[Callable[..., None]]:
    """A tqdm bar as a function `advance(count=1, **figures)`. Without `progress`, or if traced, it is idle.

    Examples:
        >>> with progress_bar(False, 3, "batch") as advance:
        ...     advance(3, loss=0.5)
    """
    check_flag("progress", progress)
    if not progress or is_transformed():
        yield lambda count=1, **figures: None
        return
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: pip install 'jaxconcepts[progress]'") from error

    with tqdm(total=total, unit=unit) as bar:

        def advance(count: int = 1, **figures: float) -> None:
            if figures:
                bar.set_postfix({name: f"{value:.4g}" for name, value in figures.items()}, refresh=False)
            bar.update(count)

        yield advance


def batch_bar(
    progress: bool, batches: Iterable[Any]
) -> contextlib.AbstractContextManager[Callable[..., None]]:
    """A `progress_bar` for one pass over a loader, which need not know its length."""
    return progress_bar(progress, len(batches) if isinstance(batches, Sized) else None, "batch")
