from artsync._cli import main

main()
