from tests.simulation.schedules import simulate


def test_no_schedule_of_faults_breaks_a_rule():
    kinds = simulate(range(400))
    reached = "lost left drained refused failure restart recovered succeeded failed stopped"
    assert min(kinds[kind] for kind in reached.split()) >= 2, kinds
    assert kinds["the last good one"] >= 20, kinds
    assert min(kinds["saved"], kinds["left on disk"]) >= 2, kinds


def test_schedules_with_rare_coincidences():
    """A backup is restored around Prepare, or as a decided value's last holder is leaving."""
    assert simulate([23794, 51594, 54376, 64084, 88996])["recovered"] >= 4
