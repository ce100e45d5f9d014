"""The fingerprint model of Ke et al.: a known signal, located from the two-step DCT feature."""
