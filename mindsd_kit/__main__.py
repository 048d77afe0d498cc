from mindsd_kit.cli import main

main()
