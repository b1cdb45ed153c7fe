"""The recipe in docs/parallel.md, with two launchers on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from string import Template

import peft
import pytest
import torch
from scenarios import models as m

ROOT = Path(__file__).parents[2]
# torchrun's store would listen on every interface. It shares this one instead, on loopback alone.
TORCHRUN = """
import sys
from torch.distributed import TCPStore, run
port, fd = map(int, sys.argv[1:3])
if fd >= 0:
    store = TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True,
        master_listen_fd=fd,
    )
run.main(sys.argv[3:])
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < (2, 9), reason="needs hybrid sharding on CPU")
def test_two_launchers_train_one_adapter(tmp_path):
    page = (ROOT / "docs" / "parallel.md").read_text()
    script = (ROOT / "examples" / "multi_node.py").read_text()
    commands = re.findall(r"^torchrun (.*)", page, re.MULTILINE)
    m.llama().save_pretrained(tmp_path / "model")
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}

    launchers = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        values = {"GPUS": 1, "HEAD": "127.0.0.1", "PORT": port, "MODEL": tmp_path / "model"}
        try:
            for node, (command, fds) in enumerate(
                zip(commands, ([server.fileno()], []), strict=True)
            ):
                home = tmp_path / f"node{node}"  # the machines share no working folder
                home.mkdir()
                (home / "multi_node.py").write_text(script)
                words = [Template(word).substitute(values) for word in command.split()]
                argv = [sys.executable, "-c", TORCHRUN, str(port), str([*fds, -1][0]), *words]
                launchers.append(subprocess.Popen(argv, cwd=home, env=env, pass_fds=fds))
            assert [launcher.wait(300) for launcher in launchers] == [0, 0]
        finally:
            for launcher in launchers:
                launcher.send_signal(signal.SIGTERM)  # a launcher ends its own ranks
                launcher.wait(60)

    loaded = peft.PeftModel.from_pretrained(m.llama(), tmp_path / "node0" / "adapter")
    learned = [param.any() for name, param in loaded.named_parameters() if "lora_B" in name]
    assert len(learned) == 6 and all(learned)
    assert not (tmp_path / "node1" / "adapter" / "adapter_config.json").exists()
