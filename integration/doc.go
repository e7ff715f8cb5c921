// Package integration tests batchfit with real Kafka brokers and real clients, all on loopback:
//
//	go test -tags integration ./integration
package integration
