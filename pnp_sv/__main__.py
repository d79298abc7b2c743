from pnp_sv.cli import main

main()
