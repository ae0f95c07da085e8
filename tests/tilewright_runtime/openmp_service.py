"""A service for a child that loads OpenMP, as the one that times kernels does."""

import ctypes
import os


class OpenMPService:
    def affinity_after_loading(self, library):
        ctypes.CDLL(library).omp_get_num_places()
        return sorted(os.sched_getaffinity(0))
