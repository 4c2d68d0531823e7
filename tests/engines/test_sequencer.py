from extproc.engines.sequencer import Sequencer
from extproc.index.events import Batch


def batch(sequence, run=0):
    return Batch(1000.0 * run + sequence, [sequence])


def live(order, *sequences, run=0):
    for sequence in sequences:
        order.add_live(sequence, batch(sequence, run))
    return released(order)


def released(order):
    return [event if isinstance(event, int) else type(event).__name__ for event in order.release(1000)[0]]


def test_batches_after_a_gap_wait_for_the_replay_and_each_is_applied_once():
    order = Sequencer()
    assert live(order, 0, 1, 4) == [0, 1]
    assert order.gap == range(2, 4)
    assert order.add_replayed(1, [(n, batch(n)) for n in range(1, 7)])
    assert released(order) == [2, 3, 4, 5, 6]
    assert live(order, 5, 6, 7) == [7]


def test_a_gap_that_cannot_be_filled_puts_earlier_blocks_in_doubt():
    order = Sequencer()
    live(order, 0, 9)
    order.add_replayed(0, [(n, batch(n)) for n in (7, 8, 9)])
    order.skip_gap()
    assert released(order) == ["EventsLost", 7, 8, 9]


def test_joining_late_loses_nothing_that_we_had():
    order = Sequencer()
    live(order, 500)
    order.skip_gap()
    assert released(order) == [500]


def test_a_sequence_that_falls_is_a_restart():
    order = Sequencer()
    live(order, 0, 1, 2)
    assert live(order, 0, run=1) == ["AllBlocksCleared", 0]
    assert live(order, 0, run=2) == ["AllBlocksCleared", 0]


def test_a_restart_is_seen_when_all_that_we_had_came_by_replay():
    order = Sequencer()
    order.add_replayed(0, [(n, batch(n)) for n in range(3)])
    released(order)
    assert live(order, 0, run=1) == ["AllBlocksCleared", 0]


def test_a_replay_shows_a_new_run_that_has_passed_our_sequence_or_not_reached_it():
    for answer in ([(n, batch(n, run=1)) for n in (1, 2, 3)], []):
        order = Sequencer()
        live(order, 0, 1)
        assert not order.add_replayed(1, answer)
        assert (released(order), order.sequence) == (["AllBlocksCleared"], None)
        assert live(order, 0, run=1) == [0]


def test_a_new_start_time_clears_once_even_if_the_events_told_us_first():
    order = Sequencer()
    order.set_start_time(10.0)
    live(order, 0, 1)
    order.set_start_time(20.0)
    assert live(order, 0, 1, run=1) == ["AllBlocksCleared", 0, 1]
    assert live(order, 0, run=2) == ["AllBlocksCleared", 0]
    order.set_start_time(30.0)
    assert released(order) == []


def test_only_the_very_next_live_batches_may_be_joined():
    order = Sequencer()
    assert (order.expects(0), order.expects(1)) == (True, False)
    order.add_joined(4, batch(4))
    assert (released(order), order.sequence, order.gap) == ([4], 4, None)
    order.add_dropped(5)
    assert (order.gap, order.expects(5), order.expects(6)) == (range(5, 6), False, False)
