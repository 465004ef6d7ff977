"""The four steps of SyncBatchNorm, between which the ranks exchange their sums."""
