"""Prices a program for TPUs from its operations. Never from CPU timings."""
