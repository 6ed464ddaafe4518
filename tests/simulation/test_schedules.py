from tests.simulation.schedules import simulate


def test_no_schedule_of_faults_breaks_a_rule():
    kinds = simulate(range(400))
    reached = "lost left drained refused failure restart recovered succeeded failed stopped"
    assert min(kinds[kind] for kind in reached.split()) >= 2, kinds
    assert kinds["the last good one"] >= 20, kinds
    assert min(kinds["saved"], kinds["left on disk"]) >= 2, kinds


def test_schedules_with_rare_coincidences():
    """A backup is restored around Prepare, or as a decided value's last holder is leaving."""
    assert simulate([23794, 51594, 54376, 64084, 87462, 88996])["recovered"] >= 4


def test_a_host_that_returns_to_a_restored_store_gives_up_a_value_that_was_decided_anew():
    assert simulate([36736])["lost"]


def test_a_signalled_host_doesnt_wait_a_day_for_a_silent_one_before_it_writes_to_disk():
    assert simulate([37033, 65657])["lost"] == 3
