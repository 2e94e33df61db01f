import random
from array import array

import pytest
from toy import ToyPages

from fourfold.batch import PAGE_TOKENS
from fourfold.engine.pages import PagePool


@pytest.mark.parametrize("seed", range(20))
def test_tables_keep_their_contents_and_no_page_leaks(seed):
    """Beside a model in which every table is a private list."""
    rng, store = random.Random(seed), ToyPages(24)
    pool, tables = PagePool(store, store.limit), []

    def write(table, contents):
        page, slot = divmod(len(contents), PAGE_TOKENS)
        contents.append(rng.random())
        store[table[page]][slot] = contents[-1]

    for _ in range(400):
        action = rng.choice(["new", "fork", "fork", "release", "release", *["append"] * 6]) if tables else "new"
        if action == "new" and pool.available >= 3:
            table, contents, length = array("i"), [], rng.randint(1, 3 * PAGE_TOKENS)
            pool.extend(table, length)
            for _ in range(length):
                write(table, contents)
            tables.append((table, contents))
        elif action == "fork":
            table, contents = rng.choice(tables)
            tables.append((pool.share(table), list(contents)))
        elif action == "release":
            pool.release(tables.pop(rng.randrange(len(tables)))[0])
        elif action == "append":
            table, contents = rng.choice(tables)
            if pool.open(table, len(contents)):
                write(table, contents)
            else:
                assert pool.available == 0
        assert pool.used == len({page for table, _ in tables for page in table})
        assert all(store.tokens(table, len(contents)) == contents for table, contents in tables)
    for table, _ in tables:
        pool.release(table)
    assert pool.used == 0


def test_pages_are_low_and_consecutive_and_the_store_grows_on_demand():
    store = ToyPages(10_000)
    pool, first, second, third = PagePool(store, store.limit), array("i"), array("i"), array("i")
    assert not store
    pool.extend(first, 40 * PAGE_TOKENS)
    pool.extend(second, 2 * PAGE_TOKENS)
    pool.release(first)
    pool.extend(third, 3 * PAGE_TOKENS)
    assert (list(second), list(third)) == ([40, 41], [0, 1, 2])
    assert len(store) <= 2 * 42
