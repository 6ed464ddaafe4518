from tests.simulation.schedules import simulate


def test_no_schedule_of_faults_breaks_a_rule():
    events = simulate(range(400))
    reached = "lost left drained failure restart recovered succeeded failed stopped"
    assert min(events[kind] for kind in reached.split()) >= 10, events
