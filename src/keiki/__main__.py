from keiki.cli import main

main()
