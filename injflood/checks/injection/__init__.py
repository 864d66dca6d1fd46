"""Judge the injection cases and the overreaching server."""
