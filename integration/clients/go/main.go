// Command clients drives Go's Kafka clients for the integration tests. It is a module of its own, so that they
// stay out of batchfit's dependencies.
//
//	clients CLIENT produce BOOTSTRAP TOPIC CODEC [NAME=VALUE ...]
//	clients CLIENT consume BOOTSTRAP TOPIC COUNT [NAME=VALUE ...]
package main

import (
	"bufio"
	"fmt"
	"iter"
	"log"
	"os"
	"strconv"
	"strings"
	"time"
)

// libraryDefault, as the value of a size, leaves the client's own.
const libraryDefault = 0

type job struct {
	bootstrap, topic string
	codec            string // or the count, for a consumer
	settings         map[string]string
}

func main() {
	j := job{bootstrap: os.Args[3], topic: os.Args[4], codec: os.Args[5], settings: map[string]string{}}
	for _, setting := range os.Args[6:] {
		name, value, _ := strings.Cut(setting, "=")
		j.settings[name] = value
	}
	jobs := map[string]func(job) error{
		"kafka-go produce": produceKafkaGo, "kafka-go consume": consumeKafkaGo,
		"sarama produce": produceSarama, "sarama consume": consumeSarama,
		"franz-go produce": produceFranzGo, "franz-go consume": consumeFranzGo,
	}
	if err := jobs[os.Args[1]+" "+os.Args[2]](j); err != nil {
		log.Fatal(err)
	}
}

func (j job) number(setting string, otherwise int) int {
	if n, err := strconv.Atoi(j.settings[setting]); err == nil {
		return n
	}
	return otherwise
}

func (j job) count() int {
	n, _ := strconv.Atoi(j.codec)
	return n
}

func input() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		lines := bufio.NewScanner(os.Stdin)
		lines.Buffer(nil, 256<<20)
		for lines.Scan() {
			if !yield([]byte(lines.Text())) {
				return
			}
		}
	}
}

func report(value []byte, err error) {
	if err != nil {
		fmt.Printf("error %s %v\n", value[:8], err)
	} else {
		fmt.Printf("ok %s\n", value[:8])
	}
}

func consumed(value []byte) { fmt.Printf("record %s\n", value) }

// failedToConsume prints an error that reached the application, which then polls again.
func failedToConsume(err error) {
	fmt.Printf("error %v\n", err)
	time.Sleep(100 * time.Millisecond)
}
