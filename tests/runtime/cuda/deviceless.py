"""Has the real cuDNN build our plans for an H100, with no GPU and no driver. Nothing is executed.

It reads pickled pairs of a problem and its bytes of workspace, and prints what became of each, as JSON. It needs a
process of its own, as cuDNN must not meet the stand-in driver.
"""

import json
import pickle
import sys
from contextlib import ExitStack

from tapegraph.runtime.cuda.libraries.cudnn_api import Api, Attribute, Kind
from tapegraph.runtime.cuda.libraries.cudnn_plans import Device, choose_plan, variant_pack
from tapegraph.runtime.cuda.libraries.library import LibraryError

# The keys are not documented. benchmarks/gpu.py saves a real GPU's description, to check or replace this one.
H100 = {
    "deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000, "cudaDeviceId": 0,
    "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1, "multiProcessorCount": 132, "warpSize": 32,
    "maxGridSize": [2**31 - 1, 65535, 65535], "maxBlockSize": [1024, 1024, 64], "maxThreadsPerBlock": 1024,
    "maxThreadsPerSM": 2048, "maxCtasPerSM": 32, "regsPerBlock": 65536, "maxRegistersPerSM": 65536,
    "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448, "reservedSharedMemoryPerBlock": 1024,
    "totalGlobalMem": 80 << 30, "l2CacheSize": 50 << 20, "smClockRateKHz": 1980000, "memClockRateKHz": 2619000,
}  # fmt: skip


def outcome(api, device, problem, room):
    """The chosen engine's numerical notes and workspace, None if there is none, or the error's text."""
    with ExitStack() as scope:
        try:
            plan = choose_plan(api, scope, device, problem, room)
        except LibraryError as error:
            return str(error)
        if plan is None:
            return None
        variant_pack(api, scope, [0x1000, 0x2000, 0x3000], 0x4000)
        (config,) = api.descriptors(scope, plan.descriptor, Attribute.EXECUTION_PLAN_ENGINE_CONFIG, Kind.ENGINECFG, 1)
        (engine,) = api.descriptors(scope, config, Attribute.ENGINECFG_ENGINE, Kind.ENGINE, 1)
        (workspace,) = api.values(plan.descriptor, Attribute.EXECUTION_PLAN_WORKSPACE_SIZE)
        return {"notes": api.values(engine, Attribute.ENGINE_NUMERICAL_NOTE, 16), "workspace": workspace}


def main():
    api = Api()
    with ExitStack() as scope:
        gpu = api.build(
            scope, Kind.DEVICEPROP, (Attribute.DEVICEPROP_JSON_REPRESENTATION, *json.dumps(H100).encode(), 0)
        )
        device = Device([], [(Attribute.ENGINEHEUR_DEVICEPROP, gpu)], [(Attribute.EXECUTION_PLAN_DEVICEPROP, gpu)])
        outcomes = [outcome(api, device, *each) for each in pickle.load(sys.stdin.buffer)]
        print(json.dumps({"device": api.device_json(gpu), "outcomes": outcomes}))


if __name__ == "__main__":
    main()
