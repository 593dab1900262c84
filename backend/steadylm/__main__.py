from steadylm.cli.main import main

main()
