"""`pumice devices` and `pumice install-cpu-driver`."""

import argparse

from pumice.commands import Commands
from pumice.engine.vulkan.devices import devices


def register(commands: Commands) -> None:
    commands.add_parser("devices", help="list the Vulkan devices").set_defaults(run=list_devices)
    parser = commands.add_parser("install-cpu-driver", help="fetch a Vulkan driver for the CPU, without root")
    parser.add_argument("--validation", action="store_true", help="fetch Vulkan's validation layers too")
    parser.set_defaults(run=install)


def list_devices(options: argparse.Namespace) -> int:
    for device in devices():
        print(f"{device.index}: {device.name}")
        print(f"   {device.vendor}, {device.kind}, {device.memory / 2**30:.1f} GiB, driver {device.driver}")
        print(f"   features: {', '.join(sorted(device.features)) or 'none beyond Vulkan 1.1'}")
        for verdict in device.verdicts.values():
            if verdict.feature:
                print(f"   checked {verdict}")
    return 0


def install(options: argparse.Namespace) -> int:
    from pumice import cpu_driver

    print(f"The CPU driver is in {cpu_driver.install(options.validation)}")
    return 0
