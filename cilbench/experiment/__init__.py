"""Run planning and execution: the stage loop, evaluation, checkpoints, exported models and sweeps."""
