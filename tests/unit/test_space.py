from hypothesis import given
from hypothesis import strategies as st

from perfmapd.maps.mapping import ANONYMOUS, FOREVER, Backing, Ending, Mapping
from perfmapd.maps.space import AddressSpace

FILE = Backing(8, 1, b"/lib")


def mapping(start, end, time, backing=FILE, offset=0, perms=1):
    return Mapping(start, end, offset if backing.device else 0, perms, backing, time, time)


def spans(space):
    return [(m.start, m.end, m.offset) for m in space]


def test_unmap_across_three_mappings_keeps_both_outer_ends():
    space = AddressSpace()
    for start in (0, 10, 20):
        space.put(mapping(start, start + 10, 1, offset=100))
    space.remove(5, 25, 2)
    assert spans(space) == [(0, 5, 100), (25, 30, 105)]
    ended = [life for life in space.take_lifetimes() if life.died_ns != FOREVER]
    assert [(life.mapping.start, life.died_ns, life.ending) for life in ended] == [
        (start, 2, Ending.UNMAPPED) for start in (0, 10, 20)
    ]


def test_a_merged_report_replaces_its_parts():
    space = AddressSpace()
    space.put(mapping(0, 10, 1, ANONYMOUS))
    space.put(mapping(0, 20, 2, ANONYMOUS))
    assert spans(space) == [(0, 20, 0)]


def test_a_copy_goes_its_own_way_and_reports_nothing_it_inherited():
    parent = AddressSpace()
    parent.put(mapping(0, 10, 1))
    child = parent.copy()
    parent.remove(0, 10, 2)
    assert spans(child) == [(0, 10, 0)]
    assert child.take_lifetimes() == []


def pages_of(mappings):
    pages = {}
    for m in mappings:
        for page in range(m.start, m.end):
            assert page not in pages
            pages[page] = (m.backing, m.perms, m.offset + page - m.start if m.backing.device else 0)
    return pages


operations = st.tuples(
    st.sampled_from([FILE, ANONYMOUS, None]),  # None unmaps
    st.integers(0, 30),
    st.integers(0, 12),
    st.integers(0, 7),
    st.booleans(),
)


@given(st.lists(operations, max_size=40))
def test_every_moment_of_the_history_equals_a_page_by_page_model(steps):
    space, model, models, stored = AddressSpace(), {}, [], {}

    def store():
        stored.update({(x.mapping.born_ns, x.mapping.start): x for x in space.take_lifetimes()})

    for time, (backing, start, size, perms, stores) in enumerate(steps):
        model = {page: shown for page, shown in model.items() if not start <= page < start + size}
        if backing:
            space.put(new := mapping(start, start + size, time, backing, time * 100, perms))
            model |= pages_of([new])
        else:
            space.remove(start, start + size, time)
        assert pages_of(space) == model
        assert all((space.find(page) is not None) == (page in model) for page in range(45))
        models.append(model)
        if stores:
            store()
    store()
    for time, model in enumerate(models):
        alive = (x.mapping for x in stored.values() if x.mapping.born_ns <= time < x.died_ns)
        assert pages_of(alive) == model
