"""The probe's cost, as ratios to Y. Usage: python benchmarks/probe.py"""

import tempfile

from timing import OPMATRIX, cost, yardstick

from opmatrix.model.records import OP_DB
from opmatrix.project.settings import Settings
from opmatrix.project.workspace import Workspace

catalog = Workspace(Settings()).catalog
every_opinfo = ",".join({opinfo.name: None for opinfo in catalog.opinfos if opinfo.origin == OP_DB})
y = yardstick()
print(f"Y = {y:.2f} s on torch {catalog.build.version}")
with tempfile.TemporaryDirectory() as folder:
    probe = (*OPMATRIX, "probe", "--no-cache", "--jobs", 2, "-o", f"{folder}/snapshot.json")
    top = cost(*probe, "--top", 125)
    print(f"top 125:                 {top.wall / y:5.1f} Y wall (target 6)")
    whole = cost(*probe, "--ops", every_opinfo)
    print(f"every OpInfo:            {whole.cpu / y:5.1f} Y CPU (target 40)")
    everything = cost(*probe, "--ops", "*")
    print(f"with all the other rows: {everything.cpu / y:5.1f} Y CPU")
    print(f"largest worker:          {everything.megabytes:5.0f} MB (target 1024)")
