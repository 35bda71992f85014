"""The lifecycle, on a provider that fails at each of its calls in turn."""

import itertools
from contextlib import suppress
from types import SimpleNamespace

import pytest

from spwn_env import lifecycle, scripts
from spwn_env.errors import Lost, SetupFailed, SpwnEnvError, Unreachable, UsageError
from spwn_env.model.record import Request
from spwn_env.model.session import Session
from spwn_env.util import files
from tests.support.memory import Killed, MemoryProvider
from tests.support.user import toml


class Driver:
    """Each command reads the session from the disk, as a new process would."""

    def __init__(self, checkout, world):
        self.checkout, self.world = checkout, world

    @property
    def session(self):
        return Session.named("one")

    def configure(self, provider="docker", image="old", ports=(), run="make", **more):
        self.wanted, self.ports = {provider: (image, "running")}, tuple(map(str, ports))
        config = {"provider": provider, "image": image, "ports": ports, "setup": {"run": run}}
        self.checkout.env_toml(toml(config | more))

    def up(self, **options):
        request = Request(str(self.checkout.worktree))
        lifecycle.up(self.session, request, ask=lambda _: True, **options)

    def revive(self):
        lifecycle.revive(self.session)

    def down(self):
        lifecycle.down(self.session)

    def arrange(self, scenario):
        """Start afresh, and return the command to be tried."""
        self.world.__init__()
        files.remove_tree(self.session.folder)
        self.configure()
        if scenario != "first up":
            self.up()
        self.home = ["file"] if "change" in scenario else []
        for box in self.world.boxes.values():
            box.home = self.home
        if scenario == "revive stopped":
            self.world.boxes["docker"].status = "stopped"
        elif scenario == "revive lost":
            self.world.boxes.clear()
        elif scenario == "config change":
            self.configure(image="new")
        elif scenario == "live change":
            self.configure(ports=[3000], run="make more")
        elif scenario == "provider change":
            self.configure(provider="local")
        self.world.calls.clear()
        return {"revive": self.revive, "down": self.down}.get(scenario.split()[0], self.up)

    @property
    def existing(self):
        return {name: (box.image, box.status) for name, box in self.world.boxes.items()}

    @property
    def lets_panes_in(self):
        return scripts.source("host/direct.sh") in self.session.launcher.read_text()

    def assert_ready(self):
        assert self.existing == self.wanted
        assert self.world.volumes.keys() == self.wanted.keys()
        (box,) = self.world.boxes.values()
        assert box.steps and (box.home, box.ports) == (self.home, self.ports)
        assert self.lets_panes_in

    def assert_gone(self):
        assert (self.world.boxes, self.world.volumes) == ({}, {})
        assert not self.session.folder.exists()


@pytest.fixture
def driver(checkout, world):
    return Driver(checkout, world)


SCENARIOS = [
    "first up",
    "revive stopped",
    "revive lost",
    "live change",
    "config change",
    "provider change",
    "down",
]
# When the call fails, and with what.
FAULTS = {
    "refused": ("before", SpwnEnvError),
    "killed before": ("before", Killed),
    "killed after": ("after", Killed),
}


def failing(error, when):
    def hook(name):
        if when(name):
            raise error("It failed.", "Try again.")

    return hook


def interruptions(driver, scenario, moment, error):
    """Yields the scenario's command each time that it has failed, one call later than before."""
    world = driver.world
    for number in itertools.count(1):
        command = driver.arrange(scenario)
        # What is dead or out of reach stays so, even for a `finally`.
        last = number if error is SpwnEnvError else 1000
        setattr(
            world, moment, failing(error, lambda _, a=number, b=last: a <= len(world.calls) <= b)
        )
        with suppress(error):
            command()
        if len(world.calls) < number:
            assert number > 1
            return
        print(f"after {world.calls[:number]}")  # shown if the test fails
        world.heal()
        yield command


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_next_run_finishes_the_job(driver, scenario, fault):
    for command in interruptions(driver, scenario, *FAULTS[fault]):
        if driver.lets_panes_in:
            own = (box for name, box in driver.world.boxes.items() if "trial" not in name)
            assert all(box.steps for box in own), "a pane skips setup"
        command()
        driver.assert_gone() if scenario == "down" else driver.assert_ready()


@pytest.mark.parametrize("scenario", ["first up", "config change", "provider change"])
def test_down_after_a_kill_leaves_nothing(driver, scenario):
    for _ in interruptions(driver, scenario, "after", Killed):
        driver.down()
        driver.assert_gone()


@pytest.mark.parametrize("scenario", ["first up", "config change", "provider change"])
def test_a_pane_after_a_kill_gets_one_whole_environment(driver, scenario):
    for _ in interruptions(driver, scenario, "after", Killed):
        lifecycle.revive(driver.session, ask=lambda _: True)
        (box,) = driver.world.boxes.values()
        assert box.status == "running" and box.steps and driver.lets_panes_in
        assert box.home == driver.home


@pytest.mark.parametrize("scenario", ["live change", "config change", "provider change"])
def test_a_failing_setup_leaves_the_old_environment_working(driver, world, scenario):
    driver.arrange(scenario)
    old, world.before = world.boxes["docker"], failing(SetupFailed, lambda name: name == "step")
    with pytest.raises(SetupFailed, match="goes on as it was"):
        driver.up()
    assert list(world.boxes.values()) == [old] and old.status == "running" and driver.lets_panes_in
    world.heal()
    driver.up()
    driver.assert_ready()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_an_engine_that_goes_away_is_not_forgotten(driver, scenario):
    for command in interruptions(driver, scenario, "before", Unreachable):
        assert driver.session.load()
        command()
        driver.assert_gone() if scenario == "down" else driver.assert_ready()


@pytest.mark.parametrize("command", ["up", "revive"])
@pytest.mark.parametrize("how", ["raises", "reports"])
def test_unreachable_creates_and_destroys_nothing(driver, world, command, how):
    driver.arrange("healthy")
    record = driver.session.record_path.read_bytes()
    if how == "raises":
        world.before = failing(Unreachable, lambda name: name == "inspect")
    else:
        world.boxes["docker"].status = "unreachable"
    with pytest.raises(Unreachable):
        getattr(driver, command)()
    assert set(world.calls) <= {"resolve", "inspect"}
    assert driver.session.record_path.read_bytes() == record


@pytest.mark.parametrize("call", ["resolve", "check"])
@pytest.mark.parametrize("scenario", ["config change", "provider change"])
def test_a_refusal_destroys_nothing(driver, world, scenario, call):
    driver.arrange(scenario)
    record = driver.session.record_path.read_bytes()
    world.before = failing(UsageError, lambda name: name == call)
    with pytest.raises(UsageError):
        driver.up()
    assert driver.existing == {"docker": ("old", "running")} and driver.lets_panes_in
    assert driver.session.record_path.read_bytes() == record


def test_data_outlives_a_new_config_and_stops_a_new_provider(driver, world):
    driver.arrange("config change")
    world.volumes["docker"].append("rows")
    driver.up()
    driver.configure(provider="local")
    with pytest.raises(UsageError, match="rows"):
        driver.up()
    assert driver.existing == {"docker": ("new", "running")}
    driver.up(rebuild=True)
    driver.home = []
    driver.assert_ready()


def test_a_healthy_up_only_looks(driver, world):
    driver.arrange("healthy")()
    assert world.calls == ["resolve", "inspect"]


def test_one_that_will_not_start_is_replaced(driver, world):
    driver.arrange("revive stopped")
    old, world.before = world.boxes["docker"], failing(Lost, lambda name: name == "start")
    driver.revive()
    driver.assert_ready()
    assert world.boxes["docker"] is not old


def test_failed_setup_is_tried_again_in_the_same_environment(driver, world):
    driver.arrange("first up")
    world.before = failing(SetupFailed, lambda name: name == "step")
    with pytest.raises(SetupFailed):
        driver.up()
    assert scripts.source("host/unfinished.sh") in driver.session.launcher.read_text()
    world.heal()
    driver.revive()
    driver.assert_ready()
    assert world.calls.count("create") == 1


def test_a_failure_after_the_steps_is_reported_and_blocks_no_command(driver, world):
    driver.arrange("first up")
    world.before = failing(SpwnEnvError, lambda name: name == "after_steps")
    with pytest.raises(SetupFailed, match=r"Setup ran, but .* It failed"):
        driver.up()
    assert driver.lets_panes_in
    world.heal()
    driver.up()
    driver.assert_ready()
    assert world.calls.count("after_steps") == 2


def test_a_steps_own_failure_outranks_one_after_it(driver, world):
    driver.arrange("first up")
    world.before = failing(SetupFailed, lambda name: name == "step")
    world.after = failing(UsageError, lambda name: name == "after_steps")
    with pytest.raises(SetupFailed):
        driver.up()
    assert world.calls[-1] == "after_steps"


def test_a_package_that_fails_holds_back_no_other_change(driver, world, monkeypatch, capfd):
    def install(tools, packages):
        raise UsageError(f"No {packages[0]}.", "Correct it.")

    monkeypatch.setattr(MemoryProvider, "root", SimpleNamespace(install=install))
    driver.arrange("healthy")
    driver.configure(ports=[3000], packages=["nothing"])
    with pytest.raises(UsageError, match="No nothing"):
        driver.up()
    driver.assert_ready()
    assert driver.session.record_path.read_text().count("nothing") == 0
    assert "applied: ports; not applied: packages" in capfd.readouterr().err


@pytest.mark.parametrize("scenario", ["config change", "provider change"])
def test_no_pane_opens_once_a_replacement_is_agreed(driver, world, scenario):
    driver.arrange(scenario)
    open_at = []
    world.before = lambda name: driver.lets_panes_in and open_at.append(name)
    driver.up()
    assert "check" in world.calls and not {"check", "step"}.intersection(open_at)


def test_the_home_folder_outlives_an_environment_whose_setup_failed(driver, world):
    driver.arrange("provider change")
    world.before = failing(SetupFailed, lambda name: name == "step" and "local" in world.boxes)
    with pytest.raises(SetupFailed):
        driver.up()
    world.heal()
    driver.configure(provider="local", image="new")
    driver.up()
    driver.assert_ready()


def test_a_host_script_that_is_edited_during_a_change_does_not_run(driver, world, checkout):
    checkout.write({"init.sh": ":"})
    checkout.devcontainer(image="old", initializeCommand="sh init.sh")
    driver.up()
    checkout.devcontainer(image="new", initializeCommand="sh init.sh")
    world.before = lambda name: name == "check" and checkout.write({"init.sh": "touch ran"})
    with pytest.raises(SpwnEnvError, match="needs your approval"):
        driver.up()
    assert not (checkout.worktree / "ran").exists()
    assert driver.existing == {"docker": ("old", "running")}
