from turnwheel.cli import main

main()
