"""Token bins, Megatron datasets and parquet."""
