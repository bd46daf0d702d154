"""Reading datasets, samples and batches without running their code, in the kernel or a worker."""
