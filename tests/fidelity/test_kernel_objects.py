"""What the kernel holds for a process is carried, made up for, or named as the obstacle."""

import asyncio

import pytest

from keiki.errors import EngineError
from tests.core.driver import counted
from tests.fidelity.driver import three_generations

CARRIED = """
own_terminal_live_and_hung_up
pipe_and_fifo deleted_file file_open_under_a_deleted_name file_of_the_template_that_was_replaced
deleted_folder deleted_program half_read_folder locks event_descriptors pending_signal_and_timer
stopped_child_and_zombie orphan_of_a_session_that_ended child_older_than_its_parents_session
terminal_with_unread_text descriptor_in_flight tcp_with_unread_data_and_half_closed
unaccepted_unix_connection system_v_queue_and_semaphore watch_on_a_folder watch_on_a_deleted_file
proc_file_of_a_process_that_ended netlink_socket deleted_folder_whose_name_is_taken
deleted_files_with_nowhere_to_be file_that_never_had_a_name listener_whose_path_was_deleted
listener_bound_from_another_folder listener_keeps_its_owner pipe_reopened_by_its_path
terminal_keeps_its_owner udp_and_ipv6 command_under_sudo process_in_a_chroot files_of_the_kernel
watch_on_a_file_of_the_template watch_on_a_renamed_file listeners_that_were_moved
database_with_nothing_in_it_yet terminal_whose_program_has_ended
terminal_with_half_a_line_and_its_echo sudo_in_the_foreground_of_a_terminal terminal_that_is_full
terminal_whose_job_has_ended proc_files_of_threads_and_descriptors
calls_that_wait_are_not_interrupted
"""


@pytest.fixture
async def holder(box):
    await box.serve("holdings.py")
    return box


async def test_objects_keep_their_state(holder):
    await holder.ask(f"hold {' '.join(CARRIED.split())}")
    for member in await three_generations(holder, lambda member: member.ask("hold"), width=1):
        for name in CARRIED.split():
            await member.ask(f"check {name}")


async def test_a_backlog_that_lasts_becomes_a_reset_and_an_overflow(holder):
    await holder.ask("hold unaccepted_tcp_connection unread_file_events")
    (copy,) = await holder.fork()
    (grandchild,) = await copy.fork()
    assert await holder.ask("check unaccepted_tcp_connection") == "request"
    assert await holder.ask("check unread_file_events") == ["early", "late"]
    assert await copy.ask("check unaccepted_tcp_connection") == "reset"
    assert await grandchild.ask("check unaccepted_tcp_connection") == "closed"
    for member in copy, grandchild:
        assert await member.ask("check unread_file_events") == ["overflow", "late"]


async def test_a_backlog_that_clears_is_waited_out(holder):
    await holder.ask("hold backlog_that_clears_once_frozen")
    for member in holder, *await holder.fork():
        assert await member.ask("check backlog_that_clears_once_frozen") == ["early", "request"]


async def test_a_dump_that_fails_for_a_while_is_tried_again(holder):
    await holder.ask("hold unix_request_accepted_once_frozen")
    before = counted("keiki_dump_retries_total")
    for member in holder, *await holder.fork():
        assert await member.ask("check unix_request_accepted_once_frozen") == ["request"]
    assert counted("keiki_dump_retries_total") > before


async def test_a_lasting_failure_names_the_process_and_the_resource(boxes, base_checkpoint):
    async def refused(name, words):
        box = await boxes.start(base_checkpoint)
        await box.serve("holdings.py")
        pid = await box.ask(f"hold {name}")
        with pytest.raises(EngineError, match=words.format(f"process {pid} \\('python3'\\)")):
            await box.fork()
        await box.ask(f"check {name}")
        await box.fork()

    await asyncio.gather(
        refused("unaccepted_unix_connection_with_data", r"{} has sent .* unix .*\(descriptor 4\)"),
        refused("traced_child", r"process \d+ \('python3'\) is being traced by {}"),
        refused("process_whose_main_thread_ended", r"process \d+ .* outlive its main thread"),
        refused("watch_on_a_deleted_folder", "{} has an inotify watch on a deleted folder"),
        refused("program_that_lost_its_permission", r"\('cat'\) runs .* no longer executable"),
        refused("corked_udp_socket", r"{} has a corked UDP socket \(descriptor 3\)"),
        refused("netlink_socket_with_an_unread_reply", "{} has a netlink socket with unread"),
    )
