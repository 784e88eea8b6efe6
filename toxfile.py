"""Lets the backends' environments see the packages of the Python that runs tox.

tox's own `system_site_packages` would miss a vendor's stack that lives in a virtual environment.
"""

import site

from tox.plugin import impl


@impl
def tox_on_install(tox_env):
    if "labels" in tox_env.conf and "installed-stack" in tox_env.conf["labels"]:
        folders = [site.getusersitepackages(), *site.getsitepackages()]
        lines = "".join(f"import site; site.addsitedir({folder!r})\n" for folder in folders)
        (tox_env.env_site_package_dir() / "installed-stack.pth").write_text(lines)
