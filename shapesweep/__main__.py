from shapesweep.cli import main

main()
