// Sends each word to its own HTTP server, on a kept-alive connection, and frees memory to the OS.
package main

import (
	"bufio"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"os"
	"runtime/debug"
)

var scratch []byte

func main() {
	var words []string
	listener, _ := net.Listen("tcp", "127.0.0.1:8000")
	go http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		words = append(words, r.URL.Path[1:])
		json.NewEncoder(w).Encode(words)
	}))
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		// Go does not clear memory that it gave back, since that must read as zeros.
		scratch = nil
		debug.FreeOSMemory()
		scratch = make([]byte, 8<<20)
		for i := range scratch {
			if scratch[i] != 0 {
				panic("fresh memory is not zero")
			}
			scratch[i] = 1
		}
		reply, err := http.Get("http://127.0.0.1:8000/" + lines.Text())
		if err != nil {
			panic(err)
		}
		io.Copy(os.Stdout, reply.Body)
		reply.Body.Close()
	}
}
