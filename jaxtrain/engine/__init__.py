"""What the commands do. `loop`, `devices`, `explanation`, `verification` and `gpu_target` are public."""
