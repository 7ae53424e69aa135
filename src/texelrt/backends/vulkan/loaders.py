"""Where a system keeps the library that offers Vulkan."""

from __future__ import annotations

import os
from pathlib import Path

# Homebrew on Apple's chips; Homebrew on Intel's, and the SDK's system-wide install; MacPorts.
_MAC_FOLDERS = ("/opt/homebrew/lib", "/usr/local/lib", "/opt/local/lib")
_MAC_LOADER, _MOLTEN_VK = "libvulkan.1.dylib", "libMoltenVK.dylib"


def libraries(platform: str) -> list[str]:
    """The names and paths to try, in order."""
    if platform != "darwin":
        return ["vulkan-1.dll" if platform == "win32" else "libvulkan.so.1"]
    sdk = os.environ.get("VULKAN_SDK")
    folders = [*([Path(sdk, "lib")] if sdk else []), *map(Path, _MAC_FOLDERS)]
    # MoltenVK has Vulkan's whole interface, so it serves with no loader. The loader of an SDK
    # whose variables are not set would not find it.
    unset = Path(os.path.expanduser("~"), "VulkanSDK").glob("*/macOS/lib")
    paths = [folder / _MAC_LOADER for folder in folders]
    paths += [folder / _MOLTEN_VK for folder in (*folders, *sorted(unset, reverse=True))]
    return [_MAC_LOADER, *(str(path) for path in paths if path.exists()), _MOLTEN_VK]
