from mlx_dataprep.cli.app import main

main()
