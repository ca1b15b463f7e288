"""Installs Chromium and opens the dashboard in it."""

import os
import shutil
import subprocess

from filelock import FileLock
from playwright.sync_api import expect

from squeezr_addons.service.runtime import get_control_token
from tests.support.tools import TOOLS_DIRECTORY

expect.set_options(timeout=30_000)

SCRIPT_PAYLOAD = "<script>window.hacked=1</script><img src=x onerror=window.hacked=1>"


def install_chromium():
    TOOLS_DIRECTORY.mkdir(exist_ok=True)
    with FileLock(TOOLS_DIRECTORY / "chromium.lock"):
        if not shutil.which("chromium"):
            apt = [*(["sudo"] if os.geteuid() else []), "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=600"]
            subprocess.run([*apt, "update"], check=True)
            subprocess.run([*apt, "install", "-y", "--no-install-recommends", "chromium"], check=True)
    return shutil.which("chromium")


def open_dashboard(page, proxy, page_name=None):
    page.goto(f"{proxy.url}/squeezr/dashboard#token={get_control_token(proxy.home)}")
    expect(page.get_by_role("heading", name="Today", exact=True)).to_be_visible()
    if page_name:
        select_page(page, page_name)


def select_page(page, page_name):
    page.get_by_role("navigation").get_by_role("link", name=page_name).click()
