"""Fails on odd seeds, by sleeping for a slice that will never return."""

import os
import time

import byways

if int(os.environ["BYWAYS_SEED"]) % 2:
    byways.inject("slice-down slice=0")
    while True:
        time.sleep(10)
