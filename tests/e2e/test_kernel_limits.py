"""A real limit that is too low for a real job."""

import resource


def few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


def test_a_coordinator_that_could_not_take_all_hosts_says_so_at_the_first(lab):
    coordinator = lab.serve(preexec_fn=few_files)
    agent = lab.agent("a", lab.script(""), nnodes=300)
    for process in (agent, coordinator):
        process.wait_for("the coordinator may need 364 open files, and the hard limit .* is 256")
