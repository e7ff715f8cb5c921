package capture

import (
	"errors"
	"fmt"
	"io"

	"github.com/gopacket/gopacket/layers"
)

var errCutOff = errors.New("cut off")

// unread counts what a capture lacks, and what could not be made out.
type unread struct {
	packets, kafkaConnections int

	end                     error
	foreignLinks, malformed int
	link                    layers.LinkType
	snapped, snapLength     int

	tlsConnections          int
	gaps, missingBytes      int
	skippedBytes            int
	damaged, unreadRequests int
	forgotten               int
}

func (u *unread) ended(err error) {
	if !errors.Is(err, io.EOF) {
		u.end = err
	}
}

func (u *unread) notes() (notes []string) {
	note := func(applies bool, text string) {
		if applies {
			notes = append(notes, text)
		}
	}
	cutOff := errors.Is(u.end, errCutOff) || errors.Is(u.end, io.ErrUnexpectedEOF)
	note(cutOff, fmt.Sprintf("The capture is cut off after %d packets.", u.packets))
	note(u.end != nil && !cutOff, fmt.Sprintf("Reading stopped after %d packets: %v.", u.packets, u.end))
	note(u.kafkaConnections == 0, fmt.Sprintf("No plaintext Kafka requests were found in %d packets.", u.packets))
	note(u.tlsConnections > 0, fmt.Sprintf("Connections that use TLS, and cannot be read: %d. To see such traffic, put batchfit in its path with --mode flag.", u.tlsConnections))
	note(u.snapped > 0, fmt.Sprintf("Packets cut short by a snap length of %d bytes: %d. Requests can be missing; capture with tcpdump -s 0.", u.snapLength, u.snapped))
	note(u.foreignLinks > 0, fmt.Sprintf("Packets on a link type that is not supported (%d): %d.", u.link, u.foreignLinks))
	note(u.malformed > 0, fmt.Sprintf("Packets that are malformed or IP fragments: %d.", u.malformed))
	note(u.gaps > 0, fmt.Sprintf("Gaps where segments are missing: %d, of %d bytes in all. A larger buffer (tcpdump -B) drops fewer.", u.gaps, u.missingBytes))
	note(u.skippedBytes > 0, fmt.Sprintf("Bytes skipped to find the start of a request, in mid-stream or after a gap: %d.", u.skippedBytes))
	note(u.damaged > 0, fmt.Sprintf("Produce requests with bytes missing, whose batches were measured from their headers alone: %d.", u.damaged))
	note(u.unreadRequests > 0, fmt.Sprintf("Produce requests that are incomplete or could not be read: %d.", u.unreadRequests))
	note(u.forgotten > 0, fmt.Sprintf("Quiet connections that were forgotten, as more than %d were open: %d. Their batches can lack responses.", maxConnections, u.forgotten))
	return notes
}
