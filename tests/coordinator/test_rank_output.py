import pytest

from meshcoord_coordinator.cli.rank_output import show


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        ("failed\rpassed\r\n", "failed\npassed\n"),
        ("a\u202eb\u2066c\u200fd\x08e\x1b[2Kf\x9bg\u2028", "a b c d ef g "),
        ("\tمی\u200cروم 👩\u200d🔬\u00a0é\n",) * 2,
    ],
)
def test_logs_can_neither_overwrite_nor_reorder_a_terminals_text(capsys, printed, shown):
    piece = {"generation": 0, "rank": 0, "host": "a", "skipped": 0, "text": printed}
    show([piece], as_json=False)
    assert capsys.readouterr().out == shown
