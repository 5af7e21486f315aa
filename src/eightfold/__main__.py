from eightfold.cli import main

main()
