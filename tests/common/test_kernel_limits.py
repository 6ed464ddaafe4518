import pytest

from meshcoord_common import kernel_limits


@pytest.mark.parametrize(
    ("ranks", "named"),
    [(8, []), (4097, ["somaxconn=8192"]), (16384, ["open files", "somaxconn=32768", "thresh3"])],
)
def test_each_limit_that_a_plan_exceeds_is_named_with_its_cure(monkeypatch, tmp_path, ranks, named):
    for name, value in {
        "net/core/somaxconn": 4096,
        "net/ipv4/neigh/default/gc_thresh3": 1024,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(kernel_limits, "_SYSCTL", tmp_path)
    monkeypatch.setattr(kernel_limits.resource, "getrlimit", lambda _: (1024, 20000))
    warnings = kernel_limits.too_low("the TCPStore", ranks, 3 * ranks, ranks // 8)
    assert all(part in warning for part, warning in zip(named, warnings, strict=True))
