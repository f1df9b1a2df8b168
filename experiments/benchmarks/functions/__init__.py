import os

# LAPACK's idle threads spin, which would count as the next call's work.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
