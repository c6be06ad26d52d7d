"""Ready-made configs. `TrainerMon("light")` loads `light.json` from here."""
