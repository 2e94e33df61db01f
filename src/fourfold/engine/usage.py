"""What an engine holds and has done."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Usage:
    """Taken without stopping the engine, so figures may be a step apart."""

    running: int  # requests
    waiting: int
    pages: int  # in use, those of the prefix cache included
    page_limit: int
    window_pages: int
    cache_bytes: int  # of those pages and window pages
    prefix_pages: int  # those that the prefix cache keeps, until a request needs the room
    prefix_window_pages: int
    prefix_bytes: int

    # Totals since the model was loaded.
    preemptions: int
    prompt_tokens: int
    cached_tokens: int  # of those, the ones found in the prefix cache
    replayed_tokens: int  # run to rebuild windows: by a causal encoder-decoder's decoder, or after a hit
    drafted_tokens: int
    accepted_tokens: int
