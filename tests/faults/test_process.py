"""Pumice lives in someone else's process. See scenarios.py for what each of these asserts."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import helpers

pytestmark = [pytest.mark.host, pytest.mark.skipif(sys.platform != "linux", reason="the shim is built for Linux")]
RIGHT = "[2.0, 3.0]\n"


def test_each_vulkan_call_may_fail(scenario):
    assert "vkQueueSubmit 0 -4" in scenario("each_call_fails", helpers.FULL)


@pytest.mark.parametrize(
    "name",
    [
        "one_refusal_is_retried",
        "a_refused_batch_runs_once_later",
        "a_batch_refused_in_the_background_runs_once_later",
        "the_device_is_lost",
        "a_wait_polls_before_it_sleeps",
        "ctrl_c_stops_a_wait",
        "ctrl_c_stops_the_compiler",
        "ctrl_c_anywhere_leaves_the_engine_right",
        "others_go_on_during_a_wait",
        "the_event_loop_goes_on",
        "exit_with_work_in_flight",
        pytest.param("long_work_is_cut", marks=pytest.mark.portable),
    ],
)
def test_the_process_stays_up(scenario, name):
    assert scenario(name) == ""


def test_a_fork_works_before_the_driver_starts_and_is_an_error_after(scenario):
    assert scenario("fork") == RIGHT + "[3.0, 4.0]\n"


def test_work_may_go_on_while_python_exits(scenario):
    assert scenario("work_after_the_main_thread_has_ended") == "5.0\n"
    assert scenario("work_in_an_exit_handler") == RIGHT


def test_a_shared_cache_that_is_then_damaged_does_no_harm(scenario, tmp_path):
    with ThreadPoolExecutor() as workers:
        assert list(workers.map(lambda _: scenario("add_one", PUMICE_CACHE=str(tmp_path)), range(3))) == [RIGHT] * 3
    entries = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:40] + os.urandom(300))
    assert scenario("add_one", PUMICE_CACHE=str(tmp_path)) == RIGHT


def test_a_cache_that_cannot_be_written_does_no_harm(scenario, tmp_path):
    """Permissions do not stop root, so a file also stands where each folder should."""
    for kind in ("spirv", "pipelines", "tuning"):
        (tmp_path / kind).touch()
    tmp_path.chmod(0o500)
    try:
        assert scenario("add_one", PUMICE_CACHE=str(tmp_path)) == RIGHT
    finally:
        tmp_path.chmod(0o700)
