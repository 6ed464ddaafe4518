from meshcoord_common.rpc.leader_search import Candidates, LeaderSearch
from meshcoord_common.rpc.transport import NotLeader, Unreachable
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import UsageError

A, B, C = (Address(name, 1) for name in "abc")


def test_a_leader_that_is_certain_is_taken_without_waiting_for_the_others():
    search = LeaderSearch(Candidates([A, B]))
    search.on_answer(B, term=2, in_doubt=False)
    assert search.leader == B


def test_of_leaders_in_doubt_the_latest_is_taken_once_all_have_been_heard():
    search = LeaderSearch(Candidates([A, B, C]))
    search.on_answer(A, term=3, in_doubt=True)
    search.on_answer(B, term=2, in_doubt=True)
    assert (search.leader, search.to_ask) == (None, [C])
    search.on_error(C, Unreachable("c is down."))
    assert search.leader == A


def test_a_standby_names_another_candidate_and_an_old_term_is_no_leader():
    search = LeaderSearch(Candidates([A]), least_term=5)
    search.on_error(A, NotLeader("a stands by.", leader=B))
    assert search.unheard == [B]
    search.on_answer(B, term=4, in_doubt=False)
    assert (search.leader, search.expects_failover) == (None, True)
    assert "a stands by; the coordinator at b:1 is in term 4" in str(search.why_none)

    search.on_error(B, refusal := UsageError("it wants TLS."))
    assert (search.why_none, search.expects_failover) == (refusal, False)
