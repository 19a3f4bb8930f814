"""HiSilicon's Performance Monitor Control Unit, which switches and reads core events in hardware."""
