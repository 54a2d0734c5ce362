# For `ray job submit --working-dir .` in a clone. In a folder of your own, use `sweepwright runtime-env`.
excludes: [/runs/, /mlruns/, .venv/, .git/, __pycache__/, /tests/, /docs/, /benchmarks/]
env_vars:
  RAY_JOB_STOP_WAIT_TIME_S: "60"  # by default, `ray job stop` kills after 3 seconds
