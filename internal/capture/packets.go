package capture

import (
	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
)

// decoder finds the TCP segment in a packet.
type decoder struct {
	ip4     layers.IPv4
	ip6     layers.IPv6
	tcp     layers.TCP
	parsers map[gopacket.LayerType]*gopacket.DecodingLayerParser
	decoded []gopacket.LayerType
	padded  []byte
}

func newDecoder() *decoder {
	d := &decoder{parsers: map[gopacket.LayerType]*gopacket.DecodingLayerParser{}}
	for _, first := range []gopacket.LayerType{
		layers.LayerTypeEthernet, layers.LayerTypeLinuxSLL, layers.LayerTypeLinuxSLL2, layers.LayerTypeLoopback, layers.LayerTypeIPv4, layers.LayerTypeIPv6,
	} {
		d.parsers[first] = gopacket.NewDecodingLayerParser(first, new(layers.Ethernet), new(layers.Dot1Q), new(layers.LinuxSLL), new(layers.LinuxSLL2),
			new(layers.Loopback), new(layers.IPv6ExtensionSkipper), &d.ip4, &d.ip6, &d.tcp)
		d.parsers[first].IgnoreUnsupported = true
	}
	return d
}

func firstLayer(p *packet) gopacket.LayerType {
	switch p.link {
	case layers.LinkTypeEthernet:
		return layers.LayerTypeEthernet
	case layers.LinkTypeLinuxSLL:
		return layers.LayerTypeLinuxSLL
	case layers.LinkTypeLinuxSLL2:
		return layers.LayerTypeLinuxSLL2
	case layers.LinkTypeNull, layers.LinkTypeLoop:
		return layers.LayerTypeLoopback
	case layers.LinkTypeRaw, layers.LinkTypeIPv4, layers.LinkTypeIPv6:
		if len(p.data) > 0 && p.data[0]>>4 == 6 {
			return layers.LayerTypeIPv6
		}
		return layers.LayerTypeIPv4
	}
	return gopacket.LayerTypeZero
}

// decode leaves the segment in d.tcp. What a short snap length cut off is filled with zeros, which keeps the
// stream in step, and a batch's size can still be read from its header.
func (d *decoder) decode(p *packet, lacking *unread) (network gopacket.Flow, ok bool) {
	parser := d.parsers[firstLayer(p)]
	if parser == nil {
		lacking.foreignLinks, lacking.link = lacking.foreignLinks+1, p.link
		return network, false
	}
	err := parser.DecodeLayers(p.data, &d.decoded)
	missing := min(p.Length-p.CaptureLength, maxPacketBytes)
	if missing > 0 {
		lacking.snapped, lacking.snapLength = lacking.snapped+1, p.CaptureLength
	} else if err != nil {
		lacking.malformed++
	}
	for _, layer := range d.decoded {
		switch layer {
		case layers.LayerTypeIPv4:
			if network = d.ip4.NetworkFlow(); d.ip4.Protocol == layers.IPProtocolTCP && d.ip4.NextLayerType() == gopacket.LayerTypeFragment {
				lacking.malformed++
			}
		case layers.LayerTypeIPv6:
			network = d.ip6.NetworkFlow()
		case layers.LayerTypeTCP:
			ok = true
		}
	}
	if ok && missing > 0 {
		d.padded = append(append(d.padded[:0], d.tcp.Payload...), make([]byte, missing)...)
		d.tcp.Payload = d.padded
	}
	return network, ok
}
