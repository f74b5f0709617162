"""Training in several processes, under Fabric's launcher, torchrun and SLURM."""

import os
import signal
import socket
import subprocess
import sys

import pytest
import torch

import relightbench
from relightbench import RelightbenchError
from relightbench.runner.training import distributed
from relightbench.runner.training.distributed import DeviceConfig
from tests.runner.training.support import read_weights
from tests.support import (
    ROOT,
    build_training_command,
    run_cli,
    run_cli_in_subprocess,
    train_tiny_model,
)

FAULTY = "tests.plugins:Faulty"
NORMALISED = "tests.plugins:Normalised"
ALL_SETTINGS = [
    f"--set={setting}"
    for setting in ("ema_decay=0.8", "clip_norm=0.2", "accumulation_steps=2", "patch_size=32")
]


def create_slurm_variables(task_count):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    return {
        "SLURM_NTASKS": str(task_count), "SLURM_JOB_NAME": "train", "SLURM_JOB_ID": "7",
        "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0",
        "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port,
    }  # fmt: skip


def start_process(command, launcher=(), **environment):
    return subprocess.Popen(
        [sys.executable, *launcher, "-m", "relightbench", *map(str, command)],
        env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
    )


def test_two_processes_resume_exactly_under_both_launchers(rendered, tmp_path):
    def build_command(name):
        options = ["--devices", 2, "--device", "cpu", "--set", "batch_size=3", *ALL_SETTINGS]
        return build_training_command(rendered, tmp_path / name, *options, name=FAULTY)

    stopped = run_cli_in_subprocess(*build_command("a"), FAULT="stop")
    assert stopped.returncode
    assert "The same command resumes" in stopped.stderr
    assert torch.load(tmp_path / "a/checkpoint.pt")["position"]["step"] == 2
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    for name, launcher in [("a", ()), ("b", [*torchrun, "--nproc-per-node=2"])]:
        process = start_process(build_command(name), launcher)
        assert process.communicate(timeout=200)[0].count("Submission") == 1
        assert process.returncode == 0
    assert read_weights(tmp_path / "a") == read_weights(tmp_path / "b")


@pytest.mark.parametrize(
    ("uses_srun", "method", "settings"),
    [(False, NORMALISED, []), (True, "tests.plugins:Linear", ALL_SETTINGS)],
)
def test_two_processes_equal_one_in_a_slurm_job(uses_srun, method, settings, rendered, tmp_path):
    def build_command(device_count):
        options = ["--device", "cpu", "--precision", "fp32", "--set", "batch_size=3", *settings]
        directory = tmp_path / str(device_count)
        return build_training_command(
            rendered, directory, *options, "--devices", device_count, name=method
        )

    run_cli(*build_command(1))
    environments = [create_slurm_variables(1)]
    if uses_srun:  # as `srun -n 2`, without --ntasks-per-node
        job = create_slurm_variables(2) | {"SLURM_STEP_ID": "0"}
        environments = [job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    processes = [start_process(build_command(2), **environment) for environment in environments]
    for process in processes:
        process.communicate(timeout=200)
        assert process.returncode == 0
    single, parallel = (relightbench.load_run(tmp_path / name, method) for name in "12")
    assert parallel.processes == 2
    torch.testing.assert_close(parallel.mix.state_dict(), single.mix.state_dict())


def test_job_of_four_tasks_trains_on_one_device(rendered, tmp_path, monkeypatch):
    for name, value in create_slurm_variables(4).items():
        monkeypatch.setenv(name, value)
    assert train_tiny_model("unet", rendered, tmp_path).training["hardware"]["devices"] == 1


def test_srun_with_one_gpu_per_task_uses_the_visible_gpu(monkeypatch):
    class FakeFabric:
        def __init__(self, **options):
            self.options = options

        def launch(self):
            pass

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(distributed, "Fabric", FakeFabric)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(RelightbenchError, match="devices=2, but torch finds 1 cuda"):
        DeviceConfig.from_options("cuda", devices=2, precision="fp32")
    os.environ |= create_slurm_variables(2) | {"SLURM_STEP_ID": "0", "SLURM_LOCALID": "1"}
    fabric = DeviceConfig.from_options("cuda", devices=2, precision="fp32").launch_processes()
    assert fabric.options["strategy"].parallel_devices == [torch.device("cuda", 0)] * 2
    with pytest.raises(RelightbenchError, match="add --ntasks-per-node 1"):
        DeviceConfig.from_options("cuda", nodes=2, precision="fp32").launch_processes()


def test_failed_rank_is_named(rendered, tmp_path):
    options = ["--devices", 2, "--device", "cpu"]
    command = build_training_command(rendered, tmp_path, *options, name=FAULTY)
    process = run_cli_in_subprocess(*command, FAULT="die")
    assert process.returncode
    assert "Traceback" not in process.stderr
    assert "rank 1 ended with code -9" in process.stderr or "[rank: 1]" in process.stderr


def test_sigusr1_saves_a_checkpoint(rendered, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", str(int(signal.SIGUSR1)))
    command = build_training_command(rendered, tmp_path, "--device", "cpu", name=FAULTY)
    run_cli(*command, exit_code=130)
    assert torch.load(tmp_path / "checkpoint.pt")["position"]["step"] == 3
