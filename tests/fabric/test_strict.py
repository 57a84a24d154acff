"""The rules of the hardware providers, enforced by a stand-in for libfabric."""

from pathlib import Path

import pytest

from tests.support import peer_process

pytestmark = pytest.mark.asyncio(loop_factories=["uvloop"])

RULES = {
    "efa": "local virtual keys no-inject no-wait unordered events repeats",
    "verbs;ofi_rxm": "local virtual keys",
    "cxi": "bound keys unordered",
}


@pytest.fixture
def run(strict_folder, monkeypatch):
    async def run(scenario, name="efa", rules=""):
        monkeypatch.setenv("LD_LIBRARY_PATH", str(strict_folder))
        monkeypatch.setenv("STRICT_NAME", name)
        monkeypatch.setenv("STRICT_RULES", rules)
        root = str(Path(__file__).parents[2])
        body = f"""
            sys.path.append({root!r})
            from tests.fabric import strict_scenarios
            await strict_scenarios.{scenario}
            print("passed")
        """
        async with peer_process(body) as process:
            assert await process.line() == "passed"

    return run


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("trouble", ["", "busy short", "errors"])
async def test_every_mode_that_a_provider_asks_for_is_honoured(run, name, trouble):
    await run(f"everything_works({bool(trouble)})", name, f"{RULES[name]} {trouble}")


async def test_chosen_keys_fit_the_providers_size(run):
    await run("everything_works(False)", "cxi", "bound")


async def test_a_limit_on_locked_memory_costs_only_speed(run):
    await run("everything_works(True)", "efa", f"{RULES['efa']} little-memory")


async def test_the_reports_and_demands_are_the_providers(run):
    await run("efa_reports_what_its_device_does()", "efa", RULES["efa"])


async def test_auto_falls_back_when_the_provider_cannot_be_opened(run):
    await run("auto_falls_back('domain failed: Permission denied')", rules="no-domain")


async def test_auto_falls_back_when_no_packet_gets_through(run):
    await run("auto_falls_back('no packet got through efa', drops_everything=True)")


async def test_a_transfer_over_a_fabric_that_has_gone_dead_finishes_through_tcp(run):
    await run("a_fabric_that_goes_dead_is_given_up()", "cxi", RULES["cxi"])


async def test_a_cancelled_operation_leaves_no_registration(run):
    await run("nothing_stays_registered_after_a_cancellation()", "efa", RULES["efa"])
