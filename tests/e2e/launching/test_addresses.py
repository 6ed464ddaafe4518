"""Launch lines whose addresses and ports are not the plain ones, on machines of their own."""

import sys

import pytest

pytestmark = pytest.mark.faults

REDUCES = """
    import os, sys, cues, torch, torch.distributed as dist
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", "".join(sys.argv[1:]) or None, rank=rank, world_size=size)
    dist.all_reduce(total := torch.ones(1), group=dist.new_group())
    cues.tell(total=int(total), master=f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}")
    dist.barrier()
    sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] < os.environ["TORCHELASTIC_MAX_RESTARTS"])
"""
TUNNEL = """
    import asyncio, sys

    async def copy(reader, writer):
        while data := await reader.read(4096):
            writer.write(data)
        writer.close()

    async def relay(reader, writer):
        there = await asyncio.open_connection(sys.argv[1], 6000)
        await asyncio.gather(copy(reader, there[1]), copy(there[0], writer))

    async def main():
        await (await asyncio.start_server(relay, "127.0.0.1", 7000)).serve_forever()

    asyncio.run(main())
"""


def launch(lab, machines, endpoints, *more):
    """A static rendezvous, with each machine's own endpoint. Returns what each last told."""
    lab.script(REDUCES)
    agents = [
        lab.meshrun(
            *("--nnodes", len(machines), "--node-rank", rank, "--rdzv-id", "job"),
            *("--rdzv-endpoint", endpoint, *(more or ["train.py"])),
            inside=machine,
        )
        for rank, (machine, endpoint) in enumerate(zip(machines, endpoints, strict=True))
    ]
    told = [agent.exits(0).facts[-1] for agent in agents]
    assert [each["total"] for each in told] == [len(machines)] * len(machines)
    return [each["master"] for each in told]


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_script_may_name_the_launchers_port_in_every_generation(network, lab, hosts):
    machines = [network.machine() for _ in range(hosts)]
    head = machines[0].at(6000)
    flags = ("--max-restarts", 1, "train.py", f"tcp://{head}")
    assert all(master.endswith(":6000") for master in launch(lab, machines, [head] * hosts, *flags))


@pytest.mark.parametrize(
    ("flags", "url", "unshared"),
    [
        ("--master-port 6000", "{ip}:6000", "0"),
        ("--rdzv-backend c10d --rdzv-endpoint localhost", "localhost:29400", "0"),
        ("--standalone", "localhost:7777", "1"),
    ],
)
def test_one_host_has_its_store_where_torchrun_would(network, lab, flags, url, unshared):
    machine, variables = network.machine(), {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": unshared}
    line = (*flags.split(), "--nproc-per-node=2", lab.script(REDUCES))
    agent = lab.meshrun(
        *line, f"tcp://{url.format(ip=machine.address)}", inside=machine, env=variables
    )
    assert [told["total"] for told in agent.exits(0).facts] == [2, 2]


def test_it_may_name_the_c10d_endpoint_though_rank_0_is_elsewhere(network, lab):
    head, other = network.machine(), network.machine()
    flags = ("--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", head.at(6000), "--host-id")
    line = (lab.script(REDUCES), f"tcp://{head.at(6000)}")
    agents = [lab.meshrun(*flags, h, *line, inside=m) for h, m in (("b", head), ("a", other))]
    assert [agent.exits(0).facts[0]["rank"] for agent in agents] == [1, 0]


def test_the_store_of_a_job_on_one_machine_stays_closed_to_others(network, lab):
    head, stranger = network.machine(), network.machine()
    script = lab.script("import cues; cues.tell(); cues.wait('never')")
    flags = ("--nnodes", 2, "--master-port", 6000, "--node-rank")
    for agent in [lab.meshrun(*flags, rank, script, inside=head) for rank in (0, 1)]:
        agent.wait_for_facts(1)
    ping = f"""if True:
        import socket, struct
        store = socket.create_connection(("{head.address}", 6000))
        store.sendall(struct.pack("<BIBI", 0, 0x3C85F7CE, 13, 7))
        print(len(store.recv(4)))
    """
    answers = [lab.python("-c", ping, inside=m).exits(0).out for m in (head, stranger)]
    assert answers == ["4\n", "0\n"]


def test_a_service_that_maps_one_port_is_enough(network, lab):
    head, other = network.machine(), network.machine()
    head.forward("10.96.0.1", 80, 6000)
    other.ip(f"route add 10.96.0.1 via {head.address}")
    masters = launch(lab, [head, other], ["10.96.0.1:6000", "10.96.0.1:80"])
    assert masters == [head.at(6000), "10.96.0.1:80"]


def test_so_is_a_tunnel(network, lab):
    head, other = network.machine(), network.machine()
    lab.start(sys.executable, lab.write("tunnel.py", TUNNEL), head.address, inside=other)
    assert launch(lab, [head, other], ["localhost:6000", "127.0.0.1:7000"])[1] == "127.0.0.1:7000"


def test_each_host_may_reach_the_head_on_a_network_of_its_own(network, lab):
    head, one, two = (network.machine(switches) for switches in ((0, 1, 2), (0, 1), (0, 2)))
    for machine in (head, one, two):
        machine.resolve({machine.namespace: machine.address})
    endpoints = [head.at(6000, switch) for switch in (0, 1, 2)]
    assert launch(lab, [head, one, two], endpoints)[1:] == endpoints[1:]


@pytest.mark.parametrize("interface", ["lo", "eth0"])
@pytest.mark.parametrize("start", [(), ("--no-warm",)], ids=["warm", "cold"])
def test_a_hosts_address_need_not_be_its_interfaces_first(network, lab, interface, start):
    machines = network.machine(), network.machine()
    for number, machine in enumerate(machines):
        machine.ip(f"address add 10.99.0.{number}/32 dev {interface}")
        peer = machines[1 - number].address
        machine.ip(f"route add 10.99.0.{1 - number} via {peer} src 10.99.0.{number}")
        machine.drop(f"ip daddr {machine.address}")
    launch(lab, machines, ["10.99.0.0:6000"] * 2, *start, "train.py")


def test_names_that_resolve_late_are_waited_for(network, lab):
    machines = network.machine(), network.machine()
    for machine in machines:
        machine.resolve({})
    flags = ("--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", "head.job")
    script = lab.script(REDUCES)
    agents = [
        lab.meshrun(*flags, f"--local_addr=pod{n}.job", script, inside=machine)
        for n, machine in enumerate(machines)
    ]
    names = {}
    for awaited in ("head.job, in --rdzv-endpoint", r"pod\d.job, in --local-addr"):
        for agent in agents:
            agent.wait_for(f"waiting up to 600 s for the name {awaited}, to resolve")
        names |= {f"pod{n}.job": m.address for n, m in enumerate(machines)} if names else {}
        names["head.job"] = machines[0].address
        for machine in machines:
            machine.resolve(names)
    assert [agent.exits(0).facts[0]["total"] for agent in agents] == [2, 2]

    late = lab.meshrun("--local-addr=typo", "--join-timeout=1", script, inside=machines[0])
    assert "the name typo, in --local-addr, has not resolved in 1 s" in late.exits(1).err


def test_agents_on_another_machine_are_preferred_to_a_second_on_the_heads(network, lab):
    head, other = network.machine(), network.machine()
    flags = ("--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", head.address)
    line = (*flags, "--rdzv-conf", "last_call_timeout=60", lab.script(REDUCES))
    crowd = [lab.meshrun(*line, inside=head) for _ in range(2)]
    crowd[0].wait_for("waiting 60 s in case more hosts join")
    assert len(lab.meshrun(*line, inside=other).exits(0).facts) == 1
    for agent in crowd:
        assert "Start one agent on each machine" in agent.exits(0).err


def test_a_host_that_falls_silent_behind_the_shared_port_has_not_hung_up(network, lab):
    head, other = network.machine(), network.machine()
    flags = ("--nnodes", 2, "--master-addr", head.address, "--rdzv-conf", "heartbeat_timeout=2")
    script = lab.script("import cues; cues.tell(); cues.wait('go')")
    agents = [
        lab.meshrun(*flags, "--node-rank", rank, script, inside=machine)
        for rank, machine in enumerate((head, other))
    ]
    agents[1].wait_for_facts(1)
    other.drop()
    lab.address = head.at(29500)
    events = lab.ask("events", "port-29500", "--follow", inside=head)
    events.wait_for("Nothing could take over, so the workers are left alone")
    other.mend()
    lab.cue("go")
    assert [len(agent.exits(0).facts) for agent in agents] == [1, 1]
