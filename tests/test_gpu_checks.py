import sys

from gpu_checks import run_together


def test_each_command_gets_its_verdict_and_none_outlives_the_limit(tmp_path):
    python = lambda code: [sys.executable, "-S", "-c", code]
    commands = {
        "good": python("print('fine')"),
        "bad": python("raise SystemExit(3)"),
        "stuck": python("import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"),
        "absent": ["no-such-sanitizer"],
    }
    assert run_together(commands, 3, tmp_path) == {
        "good": "passed",
        "bad": "failed",
        "stuck": "out of time",
        "absent": "not run: no-such-sanitizer is not on PATH",
    }
    assert (tmp_path / "good.log").read_text() == "fine\n"
