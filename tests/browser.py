"""Headless Chromium that stays off the network."""

import os
import shutil

try:
    from selenium import webdriver
except ImportError:
    webdriver = None

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1400,1000"
)


def start_browser():
    """None without the selenium package, or without chromium and chromedriver on PATH."""
    chromium, chromedriver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (webdriver and chromium and chromedriver):
        return None
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in FLAGS.split() + (["--no-sandbox"] if os.geteuid() == 0 else []):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(chromedriver))
