"""Measurements. Each script compares with a peer or baseline in the same run."""
